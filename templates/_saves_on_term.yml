# Has the Trainer of Transformers save on TERM.
# If `saves_on_term`, a template adds to its command the flag that jit_checkpoint.py prints.
vars:
  # The Trainer would save just after DeepSpeed has updated the weights, but under the number of the step before.
  saves_on_term: "{{ '--deepspeed' not in extra and '--enable_jit_checkpoint' not in extra }}"

files:
  jit_checkpoint.py: {from: files/jit_checkpoint.py}
