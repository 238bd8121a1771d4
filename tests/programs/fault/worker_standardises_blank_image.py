"""A DataLoader worker standardises each image, and a blank one has no spread. The loss is in another process."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Scans(torch.utils.data.Dataset):
    def __init__(self):
        self.images = torch.rand(32, 16)
        self.images[21] = 0.0

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        return (image - image.mean()) / image.std(), index % 2  # origin


model = nn.Linear(16, 2)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(Scans(), batch_size=4, num_workers=2, multiprocessing_context="fork")
for step, (x, y) in enumerate(loader):
    loss = F.cross_entropy(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
