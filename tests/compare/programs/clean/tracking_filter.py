import torch

torch.manual_seed(409)
DTYPE = torch.float32
eye = torch.eye(4, dtype=DTYPE)
motion, sensor = eye + 0.25 * torch.diag(torch.ones(2, dtype=DTYPE), 2), eye[:2]
process, noise = 0.05 * eye, 0.3 * eye[:2, :2]
readings = (torch.randn(120, 2).mul(8).round() / 8).to(DTYPE).cumsum(0)
state, covariance, track, changes = torch.zeros(4, dtype=DTYPE), eye, [], []
for reading in readings:
    state, prior = motion @ state, motion @ covariance @ motion.T + process
    gain = torch.linalg.solve(sensor @ prior @ sensor.T + noise, sensor @ prior).T
    state = state + gain @ (reading - sensor @ state)
    rest = eye - gain @ sensor
    updated = rest @ prior @ rest.T + gain @ noise @ gain.T
    changes.append((updated - covariance).norm())
    covariance = updated - 0.5 * (updated - updated.T)
    track.append(state)
print(torch.stack(track)[::6])
