name: graphcut validate
description: Check that two ONNX models, or a model and its split folder, compute the same.
inputs:
  reference:
    description: The model that is known to be right.
    required: true
  candidate:
    description: A model or a split folder. Leave it out to compare CUDA with the CPU.
  provider:
    description: cpu or cuda. There is no default, so that a GPU job cannot pass on the CPU.
    required: true
  feeds:
    description: .npz files or test_data_set folders, one a line.
  dims:
    description: NAME=N, one a line.
  rtol:
    description: Relative tolerance.
  atol:
    description: Absolute tolerance.
  min-cosine:
    description: The least cosine similarity, for quantised models.
  junit:
    description: Where to write a JUnit report.
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false
    - shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        INPUT_PROVIDER: ${{ inputs.provider }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/graphcut"
        python="$RUNNER_TEMP/graphcut/bin/python"
        [ "$RUNNER_OS" != Windows ] || python="$RUNNER_TEMP/graphcut/Scripts/python"
        case "$INPUT_PROVIDER" in cuda*) extra="[cuda]" ;; *) extra="" ;; esac
        "$python" -m pip install --quiet "$GITHUB_ACTION_PATH$extra"
        echo "GRAPHCUT_PYTHON=$python" >> "$GITHUB_ENV"
    - shell: bash
      env:
        INPUT_REFERENCE: ${{ inputs.reference }}
        INPUT_CANDIDATE: ${{ inputs.candidate }}
        INPUT_PROVIDER: ${{ inputs.provider }}
        INPUT_FEEDS: ${{ inputs.feeds }}
        INPUT_DIMS: ${{ inputs.dims }}
        INPUT_RTOL: ${{ inputs.rtol }}
        INPUT_ATOL: ${{ inputs.atol }}
        INPUT_MIN_COSINE: ${{ inputs.min-cosine }}
        INPUT_JUNIT: ${{ inputs.junit }}
      run: |
        # GitHub does not enforce `required`.
        case "$INPUT_PROVIDER" in
          cpu | cuda | cuda:*) ;;
          *) echo "error: set provider to cpu or cuda" >&2; exit 2 ;;
        esac
        arguments=("--provider=$INPUT_PROVIDER")
        add() {
          while read -r value; do
            [ -z "$value" ] || arguments+=("$1=$value")
          done <<< "${2//$'\r'/}"
        }
        add --feeds "$INPUT_FEEDS"
        add --dim "$INPUT_DIMS"
        add --rtol "$INPUT_RTOL"
        add --atol "$INPUT_ATOL"
        add --min-cosine "$INPUT_MIN_COSINE"
        add --junit "$INPUT_JUNIT"
        "$GRAPHCUT_PYTHON" -P -m graphcut validate "${arguments[@]}" -- \
          "$INPUT_REFERENCE" ${INPUT_CANDIDATE:+"$INPUT_CANDIDATE"}
