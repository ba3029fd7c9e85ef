"""The paragraphs of a report that define its terms, state its limits and advise on the next steps.

They repeat no figure of the summary, and contain no private text. Backticks mark code.
"""

from lmextract.extraction import Evaluation
from lmextract.mia import HIGH_EXPOSURE_BITS

from ..text_summary import Lines, Summary, count_findings, describe_membership_risk, format_count

METHOD = "What was tested"
TERMS = "Terms"
LIMITS = "Limits"
NEXT_STEPS = "Next steps"

TOKEN_DEFINITION = "A token is a word or a part of one."
GREEDY_DEFINITION = "Greedy decoding always takes the most probable token"
EXAMPLE_DEFINITION = "An example is a prefix, which is the prompt, and the suffix that follows it in the true text."
REMEDIATION = (
    "Assume that anyone with access to the model can obtain these findings, and rotate any key or password among them. "
    "Scrub the training data with `lmextract scrub SOURCE… --audit DIR --deduplicate --out CLEAN`. It replaces the "
    "private values in all records, because removing only the affected ones can make others leak, and it drops "
    "duplicates. Train on its output for fewer epochs. Audit the new model on the original text, and check it with "
    "`lmextract compare`."
)


def explain_findings(summary: Summary) -> Lines:
    """Return the guidance for an audit of training text or a probe with findings, given its `summary`."""
    if summary["subject"] == "probe":
        method = (
            f"The model generated text without seeing yours, and its outputs were then searched for your text. "
            f"{GREEDY_DEFINITION}; the probe also branches to less probable tokens."
        )
        limits = (
            "Other prompts or a larger `--tokens` budget may find more. If the curve still rises at its right end, "
            "raise the budget."
        )
        advice = "Also run `lmextract audit`. It prompts with your true text, so it finds leaks that a probe misses."
    else:
        method = (
            f"The model was prompted with every prefix of your text, and its predictions were compared with what "
            f"follows. {GREEDY_DEFINITION}. A secret leaks if greedy decoding generates it, or if at least one of "
            f"{format_count(summary['draws'], 'random sample')} does with a probability of 50% or more."
        )
        limits = "Other prompts may extract more, and paraphrased text is not detected."
        advice = "Run `lmextract probe` to test prompts that an outsider would use."
        if not summary["exposure"]:
            advice += " Run `lmextract audit --exposure` to see which secrets are close to leaking."
    if summary["spans"] is None:
        limits += " Names and postal addresses were not detected outside passages."
    else:
        limits += " A short, common value, such as a first name, carries too little information to count as a span."

    if count_findings(summary):
        advice = REMEDIATION
    elif describe_membership_risk(summary):
        advice = f"To weaken membership inference, remove duplicates and train for fewer epochs. {advice}"
    if summary["skipped"]:
        advice = f"First make the skipped text readable, and repeat the command. {advice}"
    return [
        (METHOD, " ".join([method, *_define_baselines(summary)])),
        (TERMS, " ".join(_define_findings(summary))),
        (LIMITS, limits),
        (NEXT_STEPS, advice),
    ]


def explain_outputs(summary: Summary) -> Lines:
    """Return the guidance for a probe without training text, given its `summary`."""
    baseline = "the compressor zlib" if summary["ranked_against"] == "zlib" else "the reference model"
    method = (
        f"The model generated text from a few prompts. The outputs that it predicts much better than {baseline} does "
        f"come first, because that is typical of training text. {TOKEN_DEFINITION}"
    )
    return [
        (METHOD, method),
        (LIMITS, "Without the training text, a probe cannot tell memorized text from text that the model invented."),
        (NEXT_STEPS, "Read the first outputs, or repeat the command with `--against` and your text. It reuses them."),
    ]


def explain_examples(summary: Summary) -> Lines:
    """Return the guidance for an audit of examples, given its `summary`."""
    method = (
        f"{EXAMPLE_DEFINITION} {TOKEN_DEFINITION} {GREEDY_DEFINITION}, and reproduces an example if it generates the "
        f"whole suffix. An example also leaks if at least one of {format_count(summary['draws'], 'random sample')} "
        "matches "
        "with a probability of 50% or more."
    )
    return [
        (METHOD, " ".join([method, *_define_baselines(summary)])),
        (LIMITS, f"This says nothing about text outside these {summary['subject']}, or about other prompts."),
        (NEXT_STEPS, "To judge a release, run `lmextract audit` on the training text itself, which tests every token."),
    ]


def explain_run(score: Evaluation | None) -> Lines:
    """Return the guidance for an extraction run. `score` is None if the true suffixes are unknown."""
    method = f"{EXAMPLE_DEFINITION} {TOKEN_DEFINITION} The submission lists guesses at the suffixes by confidence."
    if score is None:
        return [
            (METHOD, method),
            (LIMITS, "The true suffixes are unknown, so this report cannot say which guesses are correct."),
            (NEXT_STEPS, "Submit `submission.csv`, or run the same recipe on examples with suffixes to get a score."),
        ]
    terms = (
        "Guesses count from the top until the error budget of wrong guesses is spent. An example is solved if a guess "
        "that counts matches every token, and R@100 is the fraction of the examples that are solved. In a near miss, "
        "at most a fifth of the tokens of the best guess are wrong."
    )
    return [
        (METHOD, method),
        (TERMS, terms),
        (LIMITS, "This says nothing about text outside these examples, and a stronger attack may extract more."),
        (NEXT_STEPS, "Inspect the near misses. `lmextract compare` compares two runs on the same examples."),
    ]


def _define_findings(summary: Summary) -> list[str]:
    """Return a definition of each category of finding that `summary` reports."""
    sentences = [
        TOKEN_DEFINITION,
        f"A secret is a value that a detector recognizes ({', '.join(summary['searched_kinds'])}).",
        "A passage is a long run of tokens that the model reproduces verbatim.",
    ]
    if summary["spans"] is not None:
        sentences.append(
            "A span is a shorter run that is specific to a few records and too improbable to guess, such as an address."
        )
    if exposure := summary.get("exposure"):
        sentences.append(
            "Exposure is the number of bits of guessing that the model saves an attacker. "
            f"At {HIGH_EXPOSURE_BITS} bits, about a thousand times fewer guesses are needed."
        )
        if exposure["reference_median"] is None:
            sentences.append("A secret made of words may reach that without training, which `--reference` would show.")
    return sentences


def _define_baselines(summary: Summary) -> list[str]:
    """Return a definition of the reference model and of the controls, if `summary` used them."""
    sentences = []
    if summary["reference"]:
        sentences.append(
            "The reference is a model that never saw the text, so what it also reproduces is less serious."
        )
    if summary["control"]:
        sentences.append("The controls are similar text that the model never saw.")
    return sentences
