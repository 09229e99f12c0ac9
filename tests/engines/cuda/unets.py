"""A small U-Net that meets every path of the convolution."""

from tests import graphs


def fused(axes, normed, width):
    """Every fusion: a pool, moments, norms on load, a transposed convolution, a concatenation and the head."""
    net = graphs.Net(3, axes)

    def block(x, width, stride=1):
        x = net.conv(x, width, 3, stride, pads=(1, 1))
        return net.activate(net.norm(x) if normed else x, "LeakyRelu")

    skip = block("x", width)
    low = block(skip, 2 * width, 2) if normed else block(net.pool(skip, "Max", 2, 2), 2 * width)
    net.conv(block(net.concat(skip, net.transposed(low, width, 2, 2)), width), 3, 1)
    net.least, net.stride = (4,) * axes, (2,) * axes
    return net
