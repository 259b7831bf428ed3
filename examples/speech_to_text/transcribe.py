"""Write down what is said: transcribe.py ENCODER DECODER TOKENIZER SOUND.wav"""

import argparse
import sys
import wave

import numpy as np
from tokenizers import Tokenizer

import packager

RATE, SECONDS, WINDOW, HOP, BANDS = 16_000, 30, 400, 160, 80
PROMPT = [50258, 50259, 50359, 50363]  # start, English, transcribe, no timestamps
END = 50257  # the tokens after it are all special


def read_sound(path: str) -> np.ndarray:
    with wave.open(path) as file:
        shape = file.getnframes(), file.getnchannels()
        if (file.getframerate(), file.getsampwidth()) != (RATE, 2) or shape[0] > RATE * SECONDS:
            sys.exit(f"error: {path} must be at most {SECONDS} s of 16-bit samples at {RATE} Hz")
        samples = np.frombuffer(file.readframes(shape[0]), "<i2").reshape(-1, shape[1])
    return np.pad(samples.mean(axis=1) / 2**15, (0, RATE * SECONDS - len(samples)))


def mel_filters() -> np.ndarray:
    """Triangles on Slaney's scale, which is linear up to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = (edges[band : band + 3] for band in range(BANDS))
    return np.array([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])


def features(samples: np.ndarray) -> np.ndarray:
    padded = np.pad(samples, WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:-1:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters() @ power.T, 1e-10))
    return np.array([np.maximum(levels, levels.max() - 8) / 4 + 1], np.float32)


def decode(decoder: packager.Model, encoded: np.ndarray) -> list[int]:
    """The likeliest token each time."""
    cached = {i.name: np.zeros(i.shape, i.dtype) for i in decoder.inputs if ".encoder." in i.name}
    tokens: list[int] = []
    decoder.reset()
    while decoder.state_length < decoder.state_capacity:
        step = {
            "input_ids": np.array([tokens[-1:] or PROMPT], np.int64),
            "use_cache_branch": np.array([bool(tokens)]),
        }
        outputs = decoder.run({"encoder_hidden_states": encoded, **step, **cached})
        if not tokens:
            cached = {name: outputs[name.replace("past_key_values", "present")] for name in cached}
        if (token := int(outputs["logits"][0, -1, : END + 1].argmax())) == END:
            break
        tokens.append(token)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribe English speech with Whisper.")
    parser.add_argument("encoder", help="the folder that encoder.onnx was built into")
    parser.add_argument("decoder", help="the folder that decoder.onnx was built into")
    parser.add_argument("tokenizer", help="the model's tokenizer.json")
    parser.add_argument("sound")
    arguments = parser.parse_args()

    sound = features(read_sound(arguments.sound))
    with packager.load(arguments.encoder) as encoder, packager.load(arguments.decoder) as decoder:
        tokens = decode(decoder, encoder.run({"input_features": sound})["last_hidden_state"])
    print(Tokenizer.from_file(arguments.tokenizer).compile().decode(tokens).strip())


if __name__ == "__main__":
    try:
        main()
    except (packager.PackagerError, OSError, EOFError, wave.Error) as error:
        sys.exit(f"error: {error}")
