#pragma once

#include "bitflock/run/workspace.h"

// For a model of which nothing says what normalization it takes.

namespace bitflock {

/// Gives the workspace the usual normalization that its labels clearly fit best, or else asks for
/// one. Only a command that `trains` keeps the scored images out of that choice.
void choose_preprocessing(Workspace& work, bool trains, Fleet& fleet);

/// Throws the error that says which words to add. `finding` is why labels did not decide.
[[noreturn]] void ask_for_preprocessing(const Subject& subject, const Settings& settings,
                                        const std::string& finding);

}  // namespace bitflock
