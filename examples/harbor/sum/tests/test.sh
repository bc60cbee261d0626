#!/bin/bash
if [ "$(cat /work/sum)" = 5050 ] && [ "$(stat -c %u /work/sum)" = 1001 ]; then
    echo 1
else
    echo 0
fi >/logs/verifier/reward.txt
