# One DeepSpeed rank: PASS_LOCAL_RANK PROGRAM_WORDS PYTHON PROGRAM... ARGUMENTS...
marks=${0%/*}
command=("$3" -u "${@:4:$2}")
if [ "$1" = true ]; then command+=("--local_rank=$LOCAL_RANK"); fi
# DeepSpeed replaces a choice of GPUs by 0, 1, 2...
if [ -n "${ORCH_CUDA_DEVICES+set}" ]; then export CUDA_VISIBLE_DEVICES=$ORCH_CUDA_DEVICES; fi
: >"$marks/running.$LOCAL_RANK"
trap : TERM INT  # the script gets these too, and may want time to save
"${command[@]}" "${@:4+$2}" || exit
mv "$marks/running.$LOCAL_RANK" "$marks/finished"
