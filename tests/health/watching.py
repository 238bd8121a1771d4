"""Watches a run as the guard does, with no guard."""

import math

import torch

from tensorsan._report import Frame
from tensorsan._trace.places import SavedPlace
from tensorsan._tracers.health import TrainingHealth

PLACE = SavedPlace((Frame("train.py", 21, source="optimizer.step()"),))


def largest_gradient(optimizer):
    gradients = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
    gradients = [each.coalesce().values() if each.is_sparse else each for each in gradients if each is not None]
    return torch.stack([each.abs().max().double() for each in gradients if each.numel()]).max().item()


class Watcher:
    def __init__(self, run, **options):
        self.run, self.findings, self.warnings, self.figures, self.harmful = run, [], [], {}, False
        names = {id(weight): name for name, weight in run.model.named_parameters()}
        self.health = TrainingHealth(lambda weights: [names[id(weight)] for weight in weights], **options)
        run.optimizer.register_step_pre_hook(self.before)
        run.optimizer.register_step_post_hook(self.after)
        run.on_clip = self.clipped

    @property
    def causes(self):
        return [finding.cause for finding in self.findings]

    def train(self, steps):
        self.run.train(steps)
        self.health.flush()
        self.listen()
        return self

    def before(self, optimizer, args, kwargs):
        scale = self.run.scaler and self.run.scaler.get_scale()
        self.health.before_update(optimizer, self.run.steps, lambda: PLACE, scale)

    def after(self, optimizer, args, kwargs):
        self.health.after_update(optimizer, largest_gradient(optimizer))
        self.listen()

    def clipped(self, norm):
        if math.isinf(norm) and math.isfinite(largest_gradient(self.run.optimizer)):
            self.health.clipped(float(norm), self.run.steps, lambda: PLACE, list(self.run.model.parameters()))

    def listen(self):
        news = self.health.news()
        self.findings += news.findings
        self.warnings += [note.what for note in news.warnings]
        self.harmful |= news.harmful
        if news.figures:
            self.figures[news.step] = news.figures
