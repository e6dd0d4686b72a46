# After any RL recipe, this shrinks it to a dry run on a CPU:
#   python train_rl.py configs/rl/grpo_tcr.yaml configs/tiny.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: demo:train
out: null  # a folder named after the config, and never the real run's
limit: 8
steps: 2
batch:
  problems: 2
  samples: 2
  updates: 2
rollout:
  max_prompt_tokens: 1024
  max_response_tokens: 48
  max_turns: 2
search:
  corpus: configs/tiny_corpus.jsonl
  url: null
critic:
  warmup_steps: 1
reward:
  overlong_buffer: null
policy:
  micro_batch_tokens: 1024
validation:
  data: null
