# Two nodes of eight MI300X on RoCE fine-tune Qwen3.5-35B-A3B with Megatron-SWIFT, in ms-swift's ROCm image.
#
#   orch doctor inventories/mi300x-roce.yml
#   orch up inventories/mi300x-roce.yml
#
# The NIC, the HCAs, the GID index and the GPU count are discovered; `orch plan` shows each with its reason.
nodes: [mi300x-1.example, mi300x-2.example]
job:
  template: megatron-sft        # `orch templates megatron-sft` lists its parameters
  workdir: /shared/qwen         # storage that both nodes mount; checkpoints go to output/ in it
  params: {model: Qwen/Qwen3.5-35B-A3B, dataset: AI-ModelScope/LongAlpaca-12k}
  env: {MODELSCOPE_CACHE: /shared/modelscope}  # one download, and the same prepared data on both nodes
  container:
    image: amdagi/modelscope:ubuntu22.04-rocm7.2.0-py312-torch2.10.0-vllm0.18.1-modelscope1.35.1-swift4.1.0
    volumes: ["/shared:/shared"]
