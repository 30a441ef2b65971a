# Runs the test $3 of the suite $2, whose binary is $1. Only a failure's output is shown.
start=$(date +%s)
if output=$("$1" --exact "$3" 2>&1); then
    case $output in *"skipped $3"*) result=skipped ;; *) result=ok ;; esac
else
    result=FAILED
    echo "$output"
fi
echo "test $2/$3 ... $result ($(($(date +%s) - start)) s)"
[ $result != FAILED ]
