#compdef koja
_koja() {
    local -a answer finished unfinished
    local line candidate description program=${(Q)words[1]} result=1
    answer=("${(@f)$(printf '%s\0' "${(@Q)words[1,CURRENT-1]}" "${(Q)PREFIX}" |
        "${program/#\~\//$HOME/}" completion zsh --answer 2>/dev/null)}")
    for line in "${(@)answer[2,-1]}"; do
        candidate=${line%%$'\t'*} description=${line#*$'\t'}
        line=${candidate//:/\\:}${description:+:$description}
        if [[ $candidate == *[=.] ]]; then unfinished+=("$line"); else finished+=("$line"); fi
    done
    _describe koja finished -- unfinished -S '' && result=0
    # _files would run a command substitution in the word. A plain $NAME is harmless.
    if [[ $answer[1] == paths && $PREFIX$SUFFIX != *('$'[^[:alpha:]_]|'`')* ]]; then
        compset -P 1 '[^/=]#='
        _files && result=0
    fi
    return result
}

# As the file _koja in $fpath, this is itself the first call.
if [[ $funcstack[1] == _koja && $zsh_eval_context[-1] == loadautofunc ]]; then _koja "$@"; else compdef _koja koja; fi
