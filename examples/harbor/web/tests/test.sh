#!/bin/bash
if [ "$(wget -qO- localhost)" = hello ]; then
    echo 1
else
    echo 0
fi >/logs/verifier/reward.txt
