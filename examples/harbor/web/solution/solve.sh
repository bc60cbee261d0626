#!/bin/bash
echo hello >/srv/index.html
