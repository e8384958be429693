name: graphcut validate
description: Check that two ONNX models, or a model and its split folder, compute the same.
inputs:
  reference:
    description: The model that is known to be right.
    required: true
  candidate:
    description: A model or a split folder. Leave it out to compare the provider, or the runtime of python, with the CPU.
  provider:
    description: Such as cpu, cuda or webgpu. There is no default, so that a GPU job cannot pass on the CPU.
    required: true
  provider-options:
    description: KEY=VALUE, one a line.
  plugins:
    description: Libraries of providers, one a line.
  custom-ops:
    description: Libraries of custom ops, one a line.
  python:
    description: The interpreter of another environment, whose onnxruntime runs the models.
  packages:
    description: Further packages to install beside graphcut, such as onnxruntime-ep-NAME, one a line.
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
  min-top1:
    description: The least share of rows whose largest score stays the same one.
  tolerances:
    description: OUTPUT:LIMITS, one a line.
  junit:
    description: Where to write a JUnit report.
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        update-environment: false
    - shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        INPUT_PROVIDER: ${{ inputs.provider }}
        INPUT_PYTHON: ${{ inputs.python }}
        INPUT_PACKAGES: ${{ inputs.packages }}
      run: |
        # This Python finds its libpython only where GitHub's own runners have it.
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$PYTHON" -m venv "$RUNNER_TEMP/graphcut"
        python="$RUNNER_TEMP/graphcut/bin/python"
        [ "$RUNNER_OS" != Windows ] || python="$RUNNER_TEMP/graphcut/Scripts/python"
        packages=("$GITHUB_ACTION_PATH")
        if [ -z "$INPUT_PYTHON" ]; then
          case "$(tr '[:upper:]' '[:lower:]' <<< "$INPUT_PROVIDER")" in
            cuda* | tensorrt*) packages=("${GITHUB_ACTION_PATH}[cuda]") ;;
            webgpu*) packages+=(onnxruntime-ep-webgpu) ;;
          esac
        fi
        while read -r package; do
          [ -z "$package" ] || packages+=("$package")
        done <<< "${INPUT_PACKAGES//$'\r'/}"
        "$python" -m pip install --quiet -- "${packages[@]}"
        echo "GRAPHCUT_PYTHON=$python" >> "$GITHUB_ENV"
    - shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        INPUT_REFERENCE: ${{ inputs.reference }}
        INPUT_CANDIDATE: ${{ inputs.candidate }}
        INPUT_PROVIDER: ${{ inputs.provider }}
        INPUT_PROVIDER_OPTIONS: ${{ inputs.provider-options }}
        INPUT_PLUGINS: ${{ inputs.plugins }}
        INPUT_CUSTOM_OPS: ${{ inputs.custom-ops }}
        INPUT_PYTHON: ${{ inputs.python }}
        INPUT_FEEDS: ${{ inputs.feeds }}
        INPUT_DIMS: ${{ inputs.dims }}
        INPUT_RTOL: ${{ inputs.rtol }}
        INPUT_ATOL: ${{ inputs.atol }}
        INPUT_MIN_COSINE: ${{ inputs.min-cosine }}
        INPUT_MIN_TOP1: ${{ inputs.min-top1 }}
        INPUT_TOLERANCES: ${{ inputs.tolerances }}
        INPUT_JUNIT: ${{ inputs.junit }}
      run: |
        [ -z "$PYTHON" ] || export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        # GitHub does not enforce `required`.
        case "$(tr -d '[:space:]' <<< "$INPUT_PROVIDER" | tr '[:upper:]' '[:lower:]')" in
          "" | auto*) echo "error: set provider to a name such as cpu or cuda, and not auto" >&2; exit 2 ;;
        esac
        arguments=("--provider=$INPUT_PROVIDER")
        add() {
          while read -r value; do
            [ -z "$value" ] || arguments+=("$1=$value")
          done <<< "${2//$'\r'/}"
        }
        add --provider-option "$INPUT_PROVIDER_OPTIONS"
        add --plugin "$INPUT_PLUGINS"
        add --custom-ops "$INPUT_CUSTOM_OPS"
        add --python "$INPUT_PYTHON"
        add --feeds "$INPUT_FEEDS"
        add --dim "$INPUT_DIMS"
        add --rtol "$INPUT_RTOL"
        add --atol "$INPUT_ATOL"
        add --min-cosine "$INPUT_MIN_COSINE"
        add --min-top1 "$INPUT_MIN_TOP1"
        add --tolerance "$INPUT_TOLERANCES"
        add --junit "$INPUT_JUNIT"
        "$GRAPHCUT_PYTHON" -P -m graphcut validate "${arguments[@]}" -- \
          "$INPUT_REFERENCE" ${INPUT_CANDIDATE:+"$INPUT_CANDIDATE"}
