#pragma once

/* The library is built with hidden visibility; this marks what it exports. */
#define GARFISH_API __attribute__((visibility("default")))
