// Just enough JSON to read a manifest and a safetensors header, in place and without allocating.
// A value is a pointer to its first character. The text must be valid, and end in a 0.
#pragma once

#include <stdbool.h>
#include <string.h>

typedef const char *Json;

static Json json_skip_space(Json at) { return at + strspn(at, " \t\r\n"); }

// What follows a value.
static Json json_end(Json at) {
    int depth = 0;
    do {
        if (*at == '"') {
            for (at++; *at && *at != '"'; at++) at += *at == '\\' && at[1];
        } else if (*at == '{' || *at == '[') {
            depth++;
        } else if (*at == '}' || *at == ']') {
            depth--;
        } else if (depth == 0) {
            return at + strcspn(at, ",]} \t\r\n");
        }
        at += *at != 0;
    } while (depth > 0 && *at);
    return at;
}

// An array's first item, or NULL. An object's items are its keys and values by turns.
static Json json_first(Json container) {
    Json at = json_skip_space(container + 1);
    return *at == ']' || *at == '}' ? NULL : at;
}

static Json json_next(Json item) {
    Json at = json_skip_space(json_end(item));
    return *at == ',' || *at == ':' ? json_skip_space(at + 1) : NULL;
}

static bool json_is(Json string, const char *text) {
    size_t n = strlen(text);
    return string && *string == '"' && !strncmp(string + 1, text, n) && string[n + 1] == '"';
}

// An object's member, or NULL if it is absent or null.
static Json json_get(Json object, const char *name) {
    for (Json key = object ? json_first(object) : NULL; key; key = json_next(json_next(key)))
        if (json_is(key, name)) return *json_next(key) == 'n' ? NULL : json_next(key);
    return NULL;
}

// The arguments that print a string with "%.*s".
#define JSON_TEXT(string) (int)(json_end(string) - (string) - 2), (string) + 1
