import pytest


@pytest.fixture(scope="session")
def smol():
    """A real tokenizer and chat template. Tests that ask for it are slow: it is a download."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(
    params=["words", pytest.param("smol", marks=pytest.mark.slow)],
)
def tokenizer(request):
    return "words" if request.param == "words" else request.getfixturevalue("smol")
