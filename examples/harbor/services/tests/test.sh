#!/bin/bash
if [ "$(cat /answer)" = "$(wget -qO- http://vault/word)" ] && [ -s /answer ]; then
    echo 1
else
    echo 0
fi >/logs/verifier/reward.txt
