#!/bin/bash
awk '{ sum += $1 } END { print sum }' "$NUMBERS" >sum
