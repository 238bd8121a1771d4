import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(277)
student = nn.Sequential(nn.Linear(10, 24), nn.Tanh(), nn.Linear(24, 4))
inputs = torch.randn(96, 10)
targets = torch.sin(inputs @ torch.randn(10, 4) * 0.4)
average = [p.detach().to(torch.bfloat16) for p in student.parameters()]
optimizer = torch.optim.SGD(student.parameters(), lr=0.05, momentum=0.5)
for step in range(120):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        predictions = student(inputs)
    loss = F.mse_loss(predictions.float(), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(average, student.parameters()):
            slow.add_(0.01 * (fast - slow))
teacher = copy.deepcopy(student)
with torch.no_grad():
    for parameter, slow in zip(teacher.parameters(), average):
        parameter.copy_(slow)
    outputs = teacher(inputs[:24])
print(outputs)
