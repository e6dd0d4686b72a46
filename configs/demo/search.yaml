# After any of configs/demo/{sft,rl,eval}.yaml: a search agent in Search-R1's tags. docs/search.md has the commands.
tools:
  names: [search]
  protocol: search_r1
search:
  corpus: data/xquad/corpus.jsonl
  top_k: 1
