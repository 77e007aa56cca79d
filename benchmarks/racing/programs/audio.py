"""Speech features, recognition and synthesis."""

from typing import Any

from racing.framework import torch
from racing.kit import Kit
from racing.programs import Step, minimizing, program

nn, F = torch.nn, torch.nn.functional


@program(1e-3)
def mel_features(kit: Kit) -> Step:
    clips = [kit.normal(40_000 + 1777 * index) for index in range(6)]
    window, filters = torch.hann_window(400), kit.normal(80, 201).abs()

    def features(clip: Any) -> Any:
        power = torch.stft(clip, 400, 160, window=window, return_complex=True).abs() ** 2
        logs = (filters @ power).clamp(min=1e-10).log10()
        return ((logs - logs.mean(1, keepdim=True)) / logs.std(1, keepdim=True)).T

    return lambda: nn.utils.rnn.pad_sequence([features(clip) for clip in clips])


@program(1e-3)
def speech_recognition(kit: Kit) -> Step:
    front, recurrent = nn.Conv1d(40, 96, 5, 2), nn.GRU(96, 96, bidirectional=True)
    model = kit.load(nn.ModuleList([front, recurrent, nn.Linear(192, 29)]))
    frames, text = kit.normal(8, 40, 203), 1 + kit.integers(28, 8, 20)

    def loss() -> Any:
        hidden, _ = recurrent(F.gelu(front(frames)).permute(2, 0, 1))
        return F.ctc_loss(model[2](hidden).log_softmax(2), text, [100] * 8, [20] * 8)

    return minimizing(loss, model.parameters())


@program(1e-3)
def vocoder(kit: Kit) -> Step:
    layers = [nn.Conv1d(80, 128, 7, padding=3)]
    for width in (128, 64, 32):
        layers += [nn.LeakyReLU(0.1), nn.ConvTranspose1d(width, width // 2, 8, 4, 2)]
        for dilation in (1, 3):
            dilated = nn.Conv1d(width // 2, width // 2, 3, padding=dilation, dilation=dilation)
            layers += [nn.LeakyReLU(0.1), dilated]
    model = kit.load(nn.Sequential(*layers, nn.Conv1d(16, 1, 7, padding=3), nn.Tanh()))
    frames = kit.normal(1, 80, 300)
    return torch.no_grad()(lambda: model(frames))


@program(1e-3)
def source_separation(kit: Kit) -> Step:
    mixture, window = kit.normal(48_000), torch.hann_window(1024)
    bases, gains = kit.normal(513, 12).abs() + 0.1, kit.normal(12, 188).abs() + 0.1

    def separate() -> Any:
        spectrum = torch.stft(mixture, 1024, 256, window=window, return_complex=True)
        magnitudes, w, h = spectrum.abs(), bases, gains
        for _ in range(8):  # Non-negative factorisation, by multiplicative updates.
            h = h * (w.T @ (magnitudes / (w @ h))) / w.sum(0)[:, None]
            w = w * ((magnitudes / (w @ h)) @ h.T) / h.sum(1)
        return torch.istft(spectrum * (w[:, :6] @ h[:6]) / (w @ h), 1024, 256, window=window)

    return separate
