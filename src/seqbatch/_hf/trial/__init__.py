"""Try a trainer's own sampler, collator, model and loss on a few samples, before it trains."""
