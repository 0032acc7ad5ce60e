"""MLA preprocessing: from hidden states to queries and the latent cache."""
