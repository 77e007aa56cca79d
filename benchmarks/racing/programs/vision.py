"""Detection, augmentation, rendering and diffusion."""

from typing import Any

from racing.framework import torch
from racing.kit import Kit
from racing.programs import Step, minimizing, mlp, program

nn, F = torch.nn, torch.nn.functional


def overlaps(first: Any, second: Any) -> Any:
    """Returns the intersection over union of each pair of boxes."""
    low = torch.max(first[:, None, :2], second[:, :2])
    shared = (torch.min(first[:, None, 2:], second[:, 2:]) - low).clamp(min=0).prod(2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second)]
    return shared / (areas[0][:, None] + areas[1] - shared)


def random_boxes(kit: Kit, count: int) -> Any:
    corners = 100 * kit.normal(count, 2)
    return torch.cat([corners, corners + 20 + 60 * kit.normal(count, 2).abs()], 1)


@program()
def box_suppression(kit: Kit) -> Step:
    boxes, logits = random_boxes(kit, 8000), kit.normal(8000, 20)

    def detect() -> Any:
        scores = logits.max(1).values
        confident = scores > 2.6
        candidates = boxes[confident][scores[confident].argsort(descending=True)]
        kept = []
        while len(candidates):
            kept.append(candidates[0])
            candidates = candidates[1:][overlaps(candidates[:1], candidates[1:])[0] < 0.3]
        return torch.stack(kept)

    return detect


@program()
def anchor_loss(kit: Kit) -> Step:
    anchors, truths = random_boxes(kit, 9000), [random_boxes(kit, n) for n in (3, 11, 26)]
    outputs = kit.normal(3, 9000, 24).requires_grad_()

    def of_image(output: Any, truth: Any) -> Any:
        best, match = overlaps(anchors, truth).max(1)
        is_positive = best > 0.4
        targets = F.one_hot(match % 20, 20).float() * is_positive[:, None]
        entropy = F.binary_cross_entropy_with_logits(output[:, 4:], targets, reduction="none")
        focal = entropy * (targets - output[:, 4:].sigmoid()).abs() ** 2
        offsets = (truth[match] - anchors)[is_positive] / 50
        return focal.mean() + F.smooth_l1_loss(output[is_positive, :4], offsets)

    return minimizing(lambda: sum(map(of_image, outputs, truths)), [outputs])


@program(1e-2)
def image_augmentation(kit: Kit) -> Step:
    photos = [kit.integers(256, 3, 375 + 9 * n, 500).to(torch.uint8) for n in range(6)]
    mean, grey = torch.tensor([0.48, 0.46, 0.41]), torch.tensor([0.3, 0.59, 0.11])

    def augment(photo: Any) -> Any:
        crop = photo[None, :, 20:340, 70:430]
        resized = F.interpolate(crop, (224, 224), mode="bilinear", antialias=True)[0].flip(-1)
        brighter = (resized * 1.2).clamp(0, 255).to(torch.uint8).float() / 255
        faded = 0.8 * brighter + 0.2 * (brighter * grey[:, None, None]).sum(0)
        return (faded - mean[:, None, None]) / 0.25

    return lambda: torch.stack([augment(photo) for photo in photos])


@program(1e-3)
def radiance_field(kit: Kit) -> Step:
    net, rays, colours = mlp(kit, 36, 96, 96, 4), kit.normal(256, 1, 3), kit.normal(256, 3)
    depths, frequencies = torch.linspace(0, 1, 48)[:, None], 2.0 ** torch.arange(6)

    def loss() -> Any:
        phases = ((rays * depths)[..., None] * frequencies).flatten(2)
        output = net(torch.cat([phases.sin(), phases.cos()], -1))
        opacity = 1 - torch.exp(-F.softplus(output[..., 3]) / 8)
        light = torch.cumprod(F.pad(1 - opacity[:, :-1], (1, 0), value=1.0), 1)
        return F.mse_loss(
            ((opacity * light)[..., None] * output[..., :3].sigmoid()).sum(1), colours
        )

    return minimizing(loss, net.parameters())


@program(1e-3)
def diffusion_sampling(kit: Kit) -> Step:
    def block(inputs: int, outputs: int) -> Any:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), convolution)

    ends = nn.Conv2d(3, 48, 3, padding=1), block(48, 3)
    middle = block(48, 96), nn.MultiheadAttention(96, 4, batch_first=True), block(144, 48)
    first, last, down, attention, up = kit.load(nn.ModuleList([*ends, *middle])).eval()

    def predict_noise(image: Any, time: float) -> Any:
        skip = first(image) + torch.sin(time * torch.arange(48.0))[:, None, None]
        low = down(F.avg_pool2d(skip, 2))
        tokens = low.flatten(2).mT
        low = low + attention(tokens, tokens, tokens, need_weights=False)[0].mT.reshape(low.shape)
        return last(up(torch.cat([F.interpolate(low, scale_factor=2.0), skip], 1)))

    @torch.no_grad()
    def sample() -> Any:
        image = torch.randn(2, 3, 32, 32)
        for time in (0.9, 0.6, 0.3):
            image = image - 0.1 * predict_noise(image, time) + 0.05 * torch.randn_like(image)
        return image

    return sample


@program(1e-3)
def point_cloud(kit: Kit) -> Step:
    edges, head = mlp(kit, 6, 48, 64), mlp(kit, 64, 64, 10)
    clouds, labels = kit.normal(6, 350, 3), kit.integers(10, 6)

    def loss() -> Any:
        nearest = (
            (clouds[:, :, None] - clouds[:, None]).norm(dim=-1).topk(12, largest=False).indices
        )
        neighbours = clouds[torch.arange(6)[:, None, None], nearest]
        centres = clouds[:, :, None].expand_as(neighbours)
        features = edges(torch.cat([neighbours - centres, centres], -1)).max(2).values
        return F.cross_entropy(head(features.mean(1)), labels)

    return minimizing(loss, [*edges.parameters(), *head.parameters()])


@program(1e-3)
def segmentation(kit: Kit) -> Step:
    def block(inputs: int, outputs: int) -> Any:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(convolution, nn.InstanceNorm2d(outputs, affine=True), nn.PReLU())

    down, middle, up, last = (
        block(3, 20),
        block(20, 40),
        nn.ConvTranspose2d(40, 20, 2, 2),
        block(40, 20),
    )
    model = kit.load(nn.ModuleList([down, middle, up, last, nn.Conv2d(20, 7, 1)]))
    images, labels = kit.normal(3, 3, 88, 104), kit.integers(7, 3, 88, 104)

    def loss() -> Any:
        fine = down(images)
        logits = model[4](last(torch.cat([fine, up(middle(F.max_pool2d(fine, 2)))], 1)))
        chances, truth = logits.softmax(1), F.one_hot(labels, 7).permute(0, 3, 1, 2).float()
        dice = 2 * (chances * truth).sum((2, 3)) / (chances + truth).sum((2, 3))
        return F.cross_entropy(logits, labels) + 1 - dice.mean()

    return minimizing(loss, model.parameters())
