"""Three hidden layers of 1024 units with dropout, on MNIST with no augmentation.

It takes seconds on a GPU, and minutes on a CPU. The settings were chosen on the last 10,000
training images, not on the test set.
"""

import argparse
import time

import densekit as dk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

mnist = dk.load_dataset("mnist")
model = dk.MLPClassifier(
    (1024, 1024, 1024),
    activation="gelu",
    scaling="max",
    input_dropout=0.2,
    dropout=0.5,
    weight_decay=0.2,
    label_smoothing=0.1,
    learning_rate="cosine",
    learning_rate_init=0.002,
    batch_size=256,
    max_iter=options.epochs,
    random_state=options.seed,
)
start = time.perf_counter()
model.fit(mnist.X_train, mnist.y_train)
seconds = time.perf_counter() - start
error = 1 - model.score(mnist.X_test, mnist.y_test)
print(f"{error:.2%} test error after {seconds:.1f} s on {model.engine_}")
