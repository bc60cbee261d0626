#!/bin/bash
wget -qO /answer http://vault/word
