#!/bin/sh
# A Slurm TaskProlog that preloads the agent for the jobs that ask for it, with no daemon:
#
#     TaskProlog=/etc/slurm/task-prolog.sh      # in slurm.conf
#     UTPX_INJECT=1 srun ./solver
#
# Slurm applies each `export` and `print` line that this prints to the task.

installed=/usr/lib/libutpx.so
[ -e /usr/lib64/libutpx.so ] && installed=/usr/lib64/libutpx.so
agent=${UTPX_AGENT:-$installed}

[ "$UTPX_INJECT" = 1 ] || exit 0
case ":$LD_PRELOAD:" in *":$agent:"* | */libutpx.so:*) exit 0 ;; esac

if [ -r "$agent" ]; then
    printf 'export LD_PRELOAD=%s\n' "${LD_PRELOAD:+$LD_PRELOAD:}$agent"
else
    printf 'print utpx: %s is missing, so this task runs without it\n' "$agent"
fi
