"""Transcribes speech with wav2vec2, as it is and with fuselet.

The second model is built with `fuselet.nn.weight_norm` in place of torch's, and then patched. It normalises a
(768, 48, 128) weight over dim 2, and its checkpoint has torch's old keys for that.
"""

import argparse
import sys
import timeit
import wave
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCTC, AutoProcessor

import fuselet

MODEL = "facebook/wav2vec2-base-960h"
RATE = 16_000
DEBIAN_CLIPS = Path("/usr/share/pocketsphinx/test/data/librivox")


def read_clip(path):
    try:
        with wave.open(str(path)) as clip:
            form = clip.getnchannels(), clip.getsampwidth(), clip.getframerate()
            frames = clip.readframes(clip.getnframes())
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"{path} cannot be read as a WAV file: {error}")
    if form != (1, 2, RATE) or len(frames) < 2 * RATE // 10:
        sys.exit(f"{path} must be mono, 16-bit, {RATE} Hz, and at least 0.1 s long")
    return torch.frombuffer(bytearray(frames), dtype=torch.int16) / 2**15


def load(weight_norm, device):
    with patch("torch.nn.utils.parametrizations.weight_norm", weight_norm):
        return AutoModelForCTC.from_pretrained(MODEL).to(device).eval()


def microseconds_a_norm(model):
    conv = model.wav2vec2.encoder.pos_conv_embed.conv
    return min(timeit.repeat(lambda: conv.weight[0, 0, 0].item(), number=5, repeat=5)) / 5 * 1e6


@torch.no_grad()
def main():
    options = parse_arguments()
    clips = [read_clip(path) for path in options.clips]
    try:
        processor = AutoProcessor.from_pretrained(MODEL)
        norms = torch.nn.utils.parametrizations.weight_norm, fuselet.nn.weight_norm
        models = [load(norm, options.device) for norm in norms]
    except OSError as error:
        sys.exit(f"{MODEL} could not be downloaded: {error}")

    report = fuselet.patch(models[1])
    same, difference = 0, 0.0
    for path, clip in zip(options.clips, clips):
        sound = processor(clip.numpy(), sampling_rate=RATE, return_tensors="pt").input_values
        expected, logits = (model(sound.to(options.device)).logits[0] for model in models)
        expected_text, text = (processor.decode(scores.argmax(-1)) for scores in (expected, logits))
        same, difference = same + (text == expected_text), max(difference, (logits - expected).abs().max())
        print(f"{path.name}: {text.lower()}", flush=True)

    print(f"\n{report}")
    print(
        f"\nagreement  {same} of {len(clips)} texts equal torch's; logits differ by at most {difference:.1e}"
    )
    theirs, ours = map(microseconds_a_norm, models)
    print(f"the norm   torch {theirs:.0f} µs, fuselet {ours:.0f} µs, on {options.device}")
    return same != len(clips)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="*", type=Path, default=sorted(DEBIAN_CLIPS.glob("*.wav")))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if not options.clips:
        parser.error("name some WAV files, or install Debian's pocketsphinx-testdata for its clips")
    return options


if __name__ == "__main__":
    sys.exit(main())
