# The cold start of ARPO and AEPO.
model: Qwen/Qwen2.5-7B-Instruct
data: dongguanting/ARPO-SFT-54K
out: runs/sft_arpo
epochs: 3
tools:
  names: [search, code_interpreter]
  protocol: arpo
batch:
  max_tokens: 15000
optimizer:
  lr: 7.0e-6
policy:
  micro_batch_tokens: 16384
  gradient_checkpointing: true
checkpoint:
  every: 200
