"""Libraries for explanation, privacy, robustness and metrics."""

import tempfile

import numpy as np
import torch
from recording import case, main, mlp, normal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@case
def opacus():
    import opacus

    found = []
    for mode in "hooks", "functorch", "ghost":
        layers = nn.Conv1d(1, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(24, 2)
        data = TensorDataset(normal(32, 1, 8), torch.randint(2, (32,)))
        model, engine = nn.Sequential(*layers), opacus.PrivacyEngine(accountant="rdp")
        model, optimizer, *rest, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=DataLoader(data, 8),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            grad_sample_mode=mode,
        )
        criterion = rest[0] if rest else nn.CrossEntropyLoss()
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
        found += [nn.utils.parameters_to_vector(model.parameters()), engine.get_epsilon(1e-5)]
    return found


@case
def captum():
    from captum import attr

    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    x = normal(2, 6).requires_grad_()
    names = "IntegratedGradients Saliency DeepLift GuidedBackprop LRP FeatureAblation"
    found = [getattr(attr, name)(model).attribute(x, target=1) for name in names.split()]
    return found, [
        attr.GradientShap(model).attribute(x, torch.zeros(4, 6), target=1),
        attr.NoiseTunnel(attr.Saliency(model)).attribute(x, target=1),
        attr.LayerConductance(model, model[0]).attribute(x, target=1),
        attr.Occlusion(model).attribute(x, (2,), target=1),
        attr.ShapleyValueSampling(model).attribute(x, target=1, n_samples=3),
        attr.KernelShap(model).attribute(x[:1], target=1, n_samples=40),
    ]


@case
def grad_cam():
    import pytorch_grad_cam as cams
    from torchvision.models import resnet18

    model, x = resnet18().eval(), normal(1, 3, 64, 64)
    return [kind(model, [model.layer3])(x, None) for kind in (cams.GradCAM, cams.LayerCAM)]


@case
def shap():
    import shap

    model, background, x = mlp(4, 8, 3), normal(10, 4), torch.rand(2, 4)
    explainers = shap.DeepExplainer(model, background), shap.GradientExplainer(model, background)
    return [each.shap_values(x).astype(np.float32) for each in explainers]


@case
def foolbox():
    import foolbox

    model, x = foolbox.PyTorchModel(mlp(6, 8, 3).eval(), (0, 1)), torch.rand(4, 6)
    attacks = foolbox.attacks.L2PGD(steps=3), foolbox.attacks.L2DeepFoolAttack(steps=3)
    return [attack(model, x, model(x).argmax(1), epsilons=0.3)[1] for attack in attacks]


@case
def torchinfo():
    from torchinfo import summary
    from torchvision.models import resnet18

    return str(summary(resnet18(), (1, 3, 32, 32), verbose=0))


@case
def tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with tempfile.TemporaryDirectory() as folder:
        with SummaryWriter(folder) as writer:
            writer.add_scalar("loss", torch.rand(()), 3)
            writer.add_histogram("weights", normal(100))
            writer.add_images("images", torch.rand(4, 3, 8, 8))
            writer.add_text("note", "hello")
            writer.add_pr_curve("curve", torch.rand(50).round(), torch.rand(50))
            writer.add_graph(mlp(4, 8, 3), normal(1, 4))
        log = EventAccumulator(folder).Reload()
    counts = torch.tensor(log.Histograms("weights")[0].histogram_value.bucket)
    return (
        log.Tags()["tensors"],
        log.Scalars("loss")[0].value,
        counts,
        log.Images("images")[0].width,
    )


@case
def torchmetrics():
    import torchmetrics as m

    task = {"task": "multiclass", "num_classes": 5}
    kinds = (
        m.Accuracy,
        m.F1Score,
        m.AUROC,
        m.AveragePrecision,
        m.ConfusionMatrix,
        m.CalibrationError,
    )
    collection, image = (
        m.MetricCollection([kind(**task) for kind in kinds]),
        torch.rand(2, 3, 24, 24),
    )
    for _ in range(2):
        collection(torch.randn(32, 5).softmax(1), torch.randint(5, (32,)))
    similarity = m.functional.image.structural_similarity_index_measure(image, image.sqrt())
    return collection.compute(), similarity, m.SpearmanCorrCoef()(normal(30), torch.randn(30))


@case
def piq():
    import piq

    x = torch.rand(2, 3, 48, 48)
    y = (x + 0.1 * normal(2, 3, 48, 48)).clamp(0, 1)
    return [metric(x, y) for metric in (piq.ssim, piq.fsim, piq.gmsd, piq.haarpsi, piq.vif_p)]


if __name__ == "__main__":
    main()
