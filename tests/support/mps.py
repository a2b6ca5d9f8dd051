"""Stand-ins for nvidia-smi and nvidia-cuda-mps-control. They log each call, and fail those that `failing` names."""

_PROGRAM = """#!/bin/sh
read -r input
call="{call}"
echo "$call" >>{folder}/calls
while read -r text; do case "$call" in *"$text"*) echo "stand-in fails"; exit 1; esac; done <{folder}/failing
{more}
"""
_CONTROL = "$CUDA_MPS_PIPE_DIRECTORY ${CUDA_VISIBLE_DEVICES:-all}$HOME: $*$input"


def install_stand_ins(folder, seen_as=None):
    folder.mkdir(exist_ok=True)
    for name in ("calls", "failing"):
        (folder / name).touch()
    starts = '[ "$1" != -d ] || echo "control is up" >"$CUDA_MPS_LOG_DIRECTORY/control.log"'
    for name, call, more in (("nvidia-smi", "$*", ""), ("nvidia-cuda-mps-control", _CONTROL, starts)):
        text = _PROGRAM.format(call=call, folder=seen_as or folder, more=more)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
