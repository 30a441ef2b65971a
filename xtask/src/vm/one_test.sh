# Runs the test $3 of the suite $2, whose binary is $1. Only a failure's output is shown.
start=$(date +%s)
if output=$("$1" --exact "$3" 2>&1); then
    # "ok", or "ignored" with the reason.
    result=$(echo "$output" | sed -n 's/^test .* [.][.][.] //p')
else
    result=FAILED
    echo "$output"
fi
echo "test $2/$3 ... ${result:-FAILED} ($(($(date +%s) - start)) s)"
[ "${result:-FAILED}" != FAILED ]
