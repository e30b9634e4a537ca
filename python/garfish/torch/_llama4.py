"""Llama 4's block of experts, for Garfish's. Importing this imports transformers."""

import torch
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe


class RoutedLlama4TextMoe(Llama4TextMoe):
    """Gives the experts each token once, with its routes. Its base gives every token to every expert."""

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.router.top_k, dim=-1)  # The other experts' scores are 0.
        return self.experts(x, ids, weights, residual=self.shared_expert(x).to(self.experts.dtype)), logits
