# Before a question's file: ask it on the demo's harder tier, on a CPU. All runs share one cold start.
prepare:
  - sft configs/demo/sft.yaml configs/demo/hard_sft.yaml
rl: configs/demo/rl.yaml configs/demo/hard_rl.yaml
eval: configs/demo/eval.yaml configs/demo/hard_eval.yaml
