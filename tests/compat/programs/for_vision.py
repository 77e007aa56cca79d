"""Libraries for images: detection, segmentation, geometry and diffusion."""

import os
import tempfile

import numpy as np
import torch
from recording import case, cat, descend, in_float64, main, normal, tokens, with_gradients
from torch import nn


@case
def torchvision():
    from torchvision import io, ops
    from torchvision.models import detection
    from torchvision.transforms.functional import pil_to_tensor

    with in_float64():
        backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8))
        backbone.out_channels = 8
        anchors = detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),))
        options = {"min_size": 64, "max_size": 64, "box_detections_per_img": 3}
        options |= {"rpn_anchor_generator": anchors, "box_batch_size_per_image": 8}
        model, images = detection.MaskRCNN(backbone, 3, **options), [torch.rand(3, 64, 64)]
        target = {"boxes": torch.tensor([[4.0, 6, 30, 40], [20, 25, 60, 50]])}
        target |= {"labels": torch.tensor([1, 2]), "masks": torch.rand(2, 64, 64).round().byte()}
        losses = descend(model.parameters(), lambda: sum(model(images, [target]).values()), 2, 0.01)
        detected = model.eval()(images)[0]
    deformable = ops.DeformConv2d(4, 6, 3, padding=1, groups=2)
    deformed = deformable(normal(2, 4, 5, 5), normal(2, 18, 5, 5), normal(2, 9, 5, 5))
    with torch.autocast("cpu"):
        pooled = ops.roi_pool(normal(1, 2, 64, 64), [target["boxes"].float()], 3)
        kept = ops.batched_nms(target["boxes"].bfloat16(), normal(2), target["labels"], 0.1)
    photo = io.decode_image(io.encode_png(pil_to_tensor(cat())))
    return losses, detected, with_gradients(deformable, deformed), pooled, kept, photo


@case
def feature_extraction():
    from torchvision import models
    from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

    found = []
    for model in models.resnet18(), models.VisionTransformer(32, 8, 1, 2, 16, 16):
        names = get_graph_node_names(model)[1]
        extractor = create_feature_extractor(model, names[5:12:3]).eval()
        found += [names, dict(extractor(normal(1, 3, 32, 32)))]
    return found


@case
def ultralytics():
    os.environ.update(YOLO_OFFLINE="1", YOLO_CONFIG_DIR=tempfile.gettempdir())
    from ultralytics import cfg, nn as layers
    from ultralytics.utils.nms import non_max_suppression

    with in_float64():
        model = layers.DetectionModel("yolo11n.yaml", nc=2, verbose=False)
        model.args, images = cfg.get_cfg(), torch.rand(2, 3, 64, 64)
        labels = {"batch_idx": torch.tensor([0.0, 1]), "cls": torch.tensor([[0.0], [1]])}
        batch = {"img": images, "bboxes": torch.tensor([[0.5, 0.5, 0.5, 0.4]] * 2), **labels}
        losses = descend(model.parameters(), lambda: model(batch)[0].sum(), 2, 1e-5)
    return losses.float(), non_max_suppression(torch.rand(1, 6, 40), 0.5, 0.3)


@case
def kornia():
    import kornia as k

    x = torch.rand(2, 3, 24, 24, requires_grad=True)
    a = k.augmentation
    augment = a.AugmentationSequential(
        a.RandomAffine(20, p=1),
        a.ColorJiggle(0.2, 0.2, 0.2, 0.1),
        a.RandomPerspective(p=1),
        a.RandomResizedCrop((16, 16)),
    )
    found = [augment(x), k.filters.gaussian_blur2d(x, 3, (1.0, 1.0)), k.filters.sobel(x)]
    found += [k.color.rgb_to_lab(x), k.morphology.dilation(x, torch.ones(3, 3))]
    found += [k.losses.ssim_loss(x, x.flip(0), 5), k.filters.median_blur(x, 3)]
    sum(each.mean() for each in found).backward()
    points = normal(1, 8, 2)
    homography = k.geometry.find_homography_dlt(points, 2 * points + 1 + 0.1 * points.flip(1))
    return found, x.grad, homography, k.enhance.equalize_clahe(x.detach(), grid_size=(2, 2))


@case
def torchio():
    import torchio as tio

    steps = tio.RandomAffine(), tio.RandomBiasField(), tio.RandomSpike(), tio.ZNormalization()
    subject = tio.Subject(scan=tio.ScalarImage(tensor=torch.rand(1, 10, 10, 10)))
    dataset = tio.SubjectsDataset([subject] * 2, tio.Compose(steps))
    return next(iter(tio.SubjectsLoader(dataset, batch_size=2)))["scan"]["data"]


@case
def segmentation_models_pytorch():
    import segmentation_models_pytorch as smp

    with in_float64():
        found, x, y = [], torch.rand(2, 3, 32, 32), torch.randint(3, (2, 32, 32))
        for kind, encoder in (smp.Unet, "resnet18"), (smp.Segformer, "mit_b0"):
            model = kind(encoder, encoder_weights=None, classes=3)
            loss = smp.losses.DiceLoss("multiclass")(logits := model(x), y)
            found += [with_gradients(model, loss + smp.losses.FocalLoss("multiclass")(logits, y))]
    return found


@case
def diffusers():
    import diffusers as d

    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"]}
    blocks |= {"up_block_types": ["AttnUpBlock2D", "UpBlock2D"], "block_out_channels": [16, 32]}
    model, scheduler = (
        d.UNet2DModel(8, layers_per_block=1, norm_num_groups=8, **blocks),
        d.DDIMScheduler(),
    )
    x, noise, times = torch.rand(2, 3, 8, 8), normal(2, 3, 8, 8), torch.tensor([10, 500])
    noisy = scheduler.add_noise(x, noise, times)
    losses = descend(
        model.parameters(), lambda: (model(noisy, times).sample - noise).square().mean()
    )
    with tempfile.TemporaryDirectory() as folder:
        d.DDIMPipeline(model, scheduler).save_pretrained(folder)
        pipeline = d.DDIMPipeline.from_pretrained(folder)
    return losses, pipeline(num_inference_steps=3, output_type="np").images


@case
def open_clip():
    import open_clip

    vision = {"layers": 1, "width": 64, "patch_size": 8, "image_size": 16}
    text = {"layers": 1, "width": 16, "heads": 2, "context_length": 6, "vocab_size": 50}
    model, loss = open_clip.CLIP(8, vision, text), open_clip.ClipLoss()
    return descend(model.parameters(), lambda: loss(*model(normal(3, 3, 16, 16), tokens(3, 6))))


@case
def spandrel():
    from spandrel import ModelLoader
    from spandrel.architectures.SwinIR import SwinIR

    model = SwinIR(
        img_size=16,
        embed_dim=12,
        depths=[2],
        num_heads=[2],
        window_size=4,
        upscale=2,
        upsampler="pixelshuffledirect",
    )
    return ModelLoader().load_from_state_dict(model.state_dict()).eval()(torch.rand(1, 3, 16, 16))


@case
def kymatio():
    from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D

    return ScatteringTorch2D(2, (16, 16))(normal(2, 16, 16))


@case
def monai():
    from monai import data, inferers, losses, metrics, networks, transforms as t, utils

    utils.set_determinism(0)
    keys = "image", "label"
    steps = [t.EnsureChannelFirstd(keys, channel_dim="no_channel"), t.ScaleIntensityd("image")]
    steps += [
        t.RandFlipd(keys, 0.5),
        t.RandAffined(keys, prob=1, rotate_range=0.3),
        t.Resized(keys, (8, 8, 8)),
    ]
    volumes = np.random.rand(2, 10, 10, 10).astype(np.float32)
    dataset = data.Dataset([{"image": v, "label": v.round()} for v in volumes], t.Compose(steps))
    batch = next(iter(data.DataLoader(dataset, batch_size=2)))
    model, x, y = networks.nets.UNet(3, 1, 1, (4, 8), (2,), num_res_units=1), *map(batch.get, keys)
    found = descend(model.parameters(), lambda: losses.DiceCELoss(sigmoid=True)(model(x), y))
    tiled = inferers.sliding_window_inference(x, 4, 8, model.eval(), mode="gaussian")
    return found, tiled, x.affine.float(), metrics.DiceMetric()(x > 0.4, y > 0.5)


if __name__ == "__main__":
    main()
