# After node.yaml: RL on all problems against those that the 7B cold start solves only sometimes.
# The profile has the recipe's prompts and budgets, since the selected file keeps its prompts.
out: runs/sweeps/selection
prepare:
  - sft configs/sft/qwen2_5_7b.yaml
  - eval configs/eval/profile.yaml
  - curate select run=runs/profile out=runs/profile/selected.jsonl overwrite=true
settings:
  all: steps=300 model=runs/sft_qwen2_5_7b/model
  selected: steps=300 model=runs/sft_qwen2_5_7b/model data=runs/profile/selected.jsonl
