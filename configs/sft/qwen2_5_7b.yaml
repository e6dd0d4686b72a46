# DemyAgent's cold start on 3,000 real tool trajectories. For 8 GPUs of 80 GB.
model: Qwen/Qwen2.5-7B-Instruct
data: Gen-Verse/Open-AgentRL-SFT-3K:full_sft_3k_shuffled_v4.parquet
out: runs/sft_qwen2_5_7b
epochs: 5
batch:
  size: 32
  max_tokens: 32768
optimizer:
  lr: 1.0e-5  # as in the released script; the paper says 5e-5
  schedule: cosine
  warmup: 0.1
  beta2: 0.95
policy:
  micro_batch_tokens: 32768
  gradient_checkpointing: true
checkpoint:
  every: 50
