"""An unstable recurrence is rolled out far past its training horizon, and the forecast is handed to NumPy."""

import torch

torch.manual_seed(0)
dynamics = 3 * torch.randn(8, 8)
state = torch.randn(8)
forecast = torch.full((120, 8), float("nan"))  # decoy
for t in range(120):
    state = dynamics @ state  # origin
    forecast[t] = state
print(forecast.numpy()[-1])  # related
