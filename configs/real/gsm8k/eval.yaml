# After configs/real/task.yaml. It grades leniently, so that the cold start gains nothing from teaching the box.
data: runs/gsm8k/data/test.jsonl
limit: 100
rollout:
  max_response_tokens: 320
