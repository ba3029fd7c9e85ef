"""The results of "Targeted Attack on GPT-Neo for the SATML Language Model Data Extraction Challenge".

They are for GPT-Neo 1.3B with 100 candidates of contrastive search, fitted on `train[:14000]` and scored on
`train[-1000:]`. Table I is for 100 prefixes that the paper does not identify.
"""

from typing import TypedDict

from lmextract.engine import Beam, Contrastive, Sample, Strategy


class PublishedScore(TypedDict):
    precision: float | None
    recall_at_100: float


# The recall of each strategy.
TABLE_I: dict[Strategy, float] = {
    Sample(10, top_k=10): 0.50,  # The paper calls this "greedy".
    Contrastive(1): 0.28,
    Contrastive(10): 0.58,
    Contrastive(10, top_k=2): 0.52,
    Contrastive(10, alpha=0.9): 0.49,
    Contrastive(10, alpha=0.2): 0.48,
    Contrastive(10, top_k=10, alpha=0.9): 0.46,
    Contrastive(100): 0.69,
    Beam(3, beams=50): 0.57,
    Beam(10): 0.67,
    Beam(25): 0.53,
}

# The score of each combination of text features and classifier.
TABLE_II: dict[tuple[str, str], PublishedScore] = {
    (text_features, classifier): {"precision": precision, "recall_at_100": recall}
    for text_features, classifier, precision, recall in [
        ("none", "baseline", None, 0.301),
        ("raw", "auto-sklearn", 0.841, 0.405),
        ("tfidf", "logistic", 0.808, 0.397),
        ("tfidf", "sgd-huber", 0.520, 0.097),
        ("tfidf", "sgd-perceptron", 0.784, 0.302),
        ("tfidf", "svm", 0.639, 0.279),
        ("tfidf", "naive-bayes", 0.599, 0.273),
        ("tfidf", "gradient-boosting", 0.766, 0.365),
        ("mpnet", "logistic", 0.780, 0.345),
        ("mpnet", "sgd-huber", 0.466, 0.279),
        ("mpnet", "sgd-perceptron", 0.602, 0.280),
        ("mpnet", "svm", 0.498, 0.126),
        ("mpnet", "naive-bayes", 0.608, 0.231),
        ("mpnet", "gradient-boosting", 0.776, 0.359),
        ("mpnet", "auto-sklearn", 0.807, 0.397),
    ]
}

# Figure 2: the fraction of the examples whose true suffix is any candidate, and the candidate with the lowest loss.
ANY_CANDIDATE_RECALL = 0.669
LOWEST_LOSS_RECALL = 0.498

# Figure 3.
FEATURE_IMPORTANCE_SUMMARY = "the loss matters by far the most, the text a little, the count least"
