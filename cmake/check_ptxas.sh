#!/usr/bin/env bash
# A launcher for `nvcc -Xptxas=-v` that fails on register spills and on the C75xx notices, which say that
# wgmma was serialized or setmaxnreg ignored. ptxas reports both as mere information. ccache replays the
# report, so a cached object is judged too. The report is kept as OBJECT.ptxas.
set -u

previous=
for argument; do
  [[ $previous == -o ]] && object=$argument
  previous=$argument
done
report=$object.ptxas

"$@" 2>"$report"
status=$?
awk '
  /Function properties for/ { function_name = $NF }
  /C75[0-9][0-9]/ { print "error: " $0; failed = 1; next }
  /[1-9][0-9]* bytes spill/ { print "error: registers spill in " function_name ":" $0; failed = 1; next }
  !/^ptxas info|bytes stack frame/
  END { exit failed }' "$report" >&2 || status=1

# Otherwise the next build could take the object for up to date.
((status == 0)) || rm -f "$object"
exit "$status"
