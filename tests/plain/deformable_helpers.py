"""Another file of the repository that deformable_hosts stands for."""

from torchvision import ops


def deform(*args):
    return ops.deform_conv2d(*args)


class Sampler:
    def __call__(self, *args):
        return self.sample(*args)

    def sample(self, *args):
        return deform(*args)


TABLE = {"deformable": deform}
