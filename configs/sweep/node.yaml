# Before a question's file: ask it at the paper's scale, on 8 GPUs of 80 GB. All runs share one cold start.
ranks: 8
prepare:
  - sft configs/sft/qwen3_4b.yaml
rl: configs/rl/grpo_tcr.yaml checkpoint.keep=1
eval: configs/eval/aime.yaml
