"""`trainer=stacked`: several runs trained as one batched model, without Lightning."""
