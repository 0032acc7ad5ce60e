"""Switching any `nn.Module` to attnkit. Nothing here needs transformers."""
