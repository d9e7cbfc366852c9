#!/bin/sh
case $1 in *yes/no*) kind=hostkey ;; *assphrase*) kind=passphrase ;; *) kind=password ;; esac
echo "[kubexm:$kind]" >&2
IFS= read -r answer && printf '%s\n' "$answer"
