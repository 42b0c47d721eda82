"""Random labels and detections, for comparing the evaluation code with pycocotools."""

import numpy as np
from support import coco_document

NAMES = {1: "cat", 2: "dog"}


def detection(image, category, box, confidence=0.9):
    return {"image_id": image, "category_id": category, "bbox": list(box), "score": confidence}


def random_case(seed, images=8, most_objects=5, most_near_each=2):
    """Return labels of every size, some of them crowds, and detections with tied scores."""
    rng = np.random.default_rng(seed)
    annotations = []
    results = []
    ids = rng.permutation(images).tolist()
    for image in ids:
        for _ in range(rng.integers(0, most_objects + 1)):
            box = np.append(rng.integers(0, 60, 2), rng.integers(10, 130) + rng.integers(0, 9, 2))
            category = int(rng.integers(1, 3))
            annotations.append((image, category, box.tolist(), int(rng.random() < 0.1)))
            for _ in range(rng.integers(0, most_near_each + 1)):
                moved = box + rng.integers(-1, 2, 4) * box[2] // rng.integers(3, 20)
                guess = category if rng.random() < 0.8 else 3 - category
                results.append(detection(image, guess, moved.tolist(), round(rng.random(), 1)))
    return coco_document([(i, f"{i}.jpg", (200, 200)) for i in ids], annotations, NAMES), results
