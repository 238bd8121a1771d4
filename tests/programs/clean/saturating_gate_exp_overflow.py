"""exp overflows by accident, but 1/(1+Inf)=0 is the right answer to float precision, as the printed comparison with
torch.sigmoid shows.

After ahmedfgad/NumPyCNN#13.
"""

import torch
from torch import nn

torch.manual_seed(0)


class SoftSilhouette(nn.Module):
    def __init__(self, sharpness=200.0):
        super().__init__()
        self.sharpness = sharpness
        self.radius = nn.Parameter(torch.tensor(0.5))

    def logits(self, grid):
        return self.sharpness * (self.radius - grid.norm(dim=-1))

    def forward(self, grid):
        return 1 / (1 + torch.exp(-self.logits(grid)))


axis = torch.linspace(-1, 1, 48)
grid = torch.stack(torch.meshgrid(axis, axis, indexing="ij"), dim=-1)
renderer = SoftSilhouette().eval()
with torch.no_grad():
    coverage = renderer(grid)
    print("covered area", 4 * coverage.mean().item())
    print("max difference", (coverage - renderer.logits(grid).sigmoid()).abs().max().item())
