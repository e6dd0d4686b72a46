# After configs/real/task.yaml and rl.yaml.
data: runs/gsm8k/data/train.jsonl
steps: 8  # few, so that two cores suffice
rollout:
  max_response_tokens: 320
