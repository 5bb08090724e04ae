"""How is it pronounced? Turn English words into phonemes with g2p-en's pretrained GRUs.

An encoder reads the letters. A decoder starts from its state and gives one phoneme a step, each of
which is the input of the next step.
"""

from __future__ import annotations

import argparse
import string

from fetch import fetch

import rnnprim

MODEL = "g2p-en==2.1.0", "g2p_en/checkpoint20.npz"

# The model's alphabets. Phonemes are ARPAbet's, in alphabetical order; a vowel ends in its stress.
LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
UNSTRESSED = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH"
STRESSED = [vowel + stress for vowel in VOWELS.split() for stress in "012"]
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>", *sorted([*STRESSED, *UNSTRESSED.split()])]


class Pronouncer:
    def __init__(self, precision: str = "f32") -> None:
        path = fetch(*MODEL)
        tensors = rnnprim.read_tensors(path)
        self.letters, self.phonemes = tensors["enc_emb"], tensors["dec_emb"]
        self.encoder = rnnprim.load(path, "enc").astype(precision)
        self.decoder = rnnprim.load(path, "dec").astype(precision)
        self.scores = rnnprim.Linear(tensors["fc_w"], tensors["fc_b"]).astype(precision)

    def __call__(self, word: str) -> list[str]:
        if not word or not set(word.lower()) <= set(string.ascii_lowercase):
            raise ValueError(f"{word!r} is not a word of the letters a to z")
        letters = [LETTERS.index(letter) for letter in [*word.lower(), "</s>"]]
        stream = self.decoder.stream()
        stream.state = self.encoder.final_state(self.letters[letters])

        spoken: list[str] = []
        phoneme = PHONEMES.index("<s>")
        while len(spoken) < 20 + 2 * len(word):  # nothing obliges the decoder to end
            phoneme = int(self.scores(stream.step(self.phonemes[phoneme])).argmax())
            if PHONEMES[phoneme] == "</s>":
                break
            spoken.append(PHONEMES[phoneme])
        return spoken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=["recurrent", "network", "activationist"])
    parser.add_argument("--precision", choices=["f32", "bf16", "f16", "int8"], default="f32")
    arguments = parser.parse_args()
    try:
        pronounce = Pronouncer(arguments.precision)
        lines = [f"{word}: {' '.join(pronounce(word))}" for word in arguments.words]
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
