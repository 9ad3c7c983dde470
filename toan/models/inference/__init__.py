"""The one fast path of eval mode, beside each model's own `logits`. Start at `plan.py`."""
