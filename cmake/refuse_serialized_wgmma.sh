#!/bin/sh
# Runs a compiler command, and fails if ptxas serialized wgmma or ignored setmaxnreg. ptxas reports
# both as mere information, though either can halve a kernel's speed.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
  *"Potential Performance Loss"*) exit 1 ;;
esac
exit $status
